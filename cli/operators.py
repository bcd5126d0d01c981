"""The `operators` commands: accounts for the console and its API."""

import sys

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import escape_unprintable, print_json, print_line
from rangegate.common.privileges import get_os_user
from rangegate.gallery.access.permissions import ROLES, Role


@click.group("operators")
def manage_operators() -> None:
    """Say who may sign in to the console or use its API. Changes hold at once."""


@manage_operators.command("add")
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES), required=True, help="What they may do.")
@click.option(
    "--token", "use_token", is_flag=True, help="For a program: print a token, and take no password."
)
@click.option("--door", metavar="NAME", help="For a display: the door that it stands beside.")
@context_options
@admin_option
def add_operator(
    context: CommandContext, name: str, role: Role, use_token: bool, door: str | None
) -> None:
    """Add an operator. The password is asked for, or is the first line of standard input."""
    if role == "display" and door is None and context.config.server is None:
        door = context.config.checkpoint
    password = None if use_token or role == "display" else _read_password()
    if context.config.server is None:
        context.create_gallery()
    with context.gallery_config.administer(get_os_user()) as admin:
        token = admin.operators.add_operator(name, role, password, door)
    token_notice = f"; the token is shown only now: {token}" if token else ""
    print_line(f"added {escape_unprintable(name)} as {role}{token_notice}")


@manage_operators.command("list")
@json_option
@context_options
@admin_option
def list_operators(context: CommandContext, as_json: bool) -> None:
    """Show the operators and their roles."""
    with context.gallery_config.administer(get_os_user()) as admin:
        operators = admin.operators.list_operators()
    for operator in operators:
        credential_type = "password" if operator.password_hash else "token"
        if as_json:
            print_json(
                {
                    "name": operator.name,
                    "role": operator.role,
                    "door": operator.door,
                    "means": credential_type,
                }
            )
        else:
            line = f"{operator.name:<20} {operator.role:<14} {credential_type:<9}"
            print_line(escape_unprintable(f"{line} {operator.door or ''}".rstrip()))


@manage_operators.command("password")
@click.argument("name")
@context_options
@admin_option
def set_password(context: CommandContext, name: str) -> None:
    """Give an operator a new password, which ends their sessions."""
    with context.gallery_config.administer(get_os_user()) as admin:
        admin.operators.set_password(name, _read_password())
    print_line(f"changed the password of {escape_unprintable(name)}")


@manage_operators.command("revoke")
@click.argument("name")
@context_options
@admin_option
def revoke_operator(context: CommandContext, name: str) -> None:
    """Remove an operator, which ends their sessions."""
    with context.gallery_config.administer(get_os_user()) as admin:
        admin.operators.revoke_operator(name)
    print_line(f"revoked {escape_unprintable(name)}")


def _read_password() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n")
    return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


COMMANDS = (manage_operators,)
