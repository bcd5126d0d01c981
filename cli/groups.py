"""The `groups` commands: checkpoints and a schedule that several people share."""

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import escape_unprintable, print_json, print_line
from rangegate.gallery.access.rule_parser import format_rule_summary, format_rules
from rangegate.gallery.access.rules import Rules


@click.group("groups")
def manage_groups() -> None:
    """Keep groups, whose members share doors and a schedule."""


@manage_groups.command("list")
@json_option
@context_options
@admin_option
def list_groups(context: CommandContext, as_json: bool) -> None:
    """Show each group's rules, and how many members it has."""
    with context.open_read_only() as admin:
        summaries = admin.groups.all()
    for group, member_count, lagging_count in summaries:
        rules = Rules(checkpoints=group.checkpoints, schedule=group.schedule)
        if as_json:
            group_rules = {
                rule: format_rules(rules)[rule] for rule in ("checkpoints", "schedule", "time_zone")
            }
            print_json(
                {"group": group.name, "members": member_count, "behind": lagging_count}
                | group_rules
            )
        else:
            lag_notice = (
                f" ({lagging_count} lack these rules; set the group again)" if lagging_count else ""
            )
            print_line(
                escape_unprintable(
                    f"{group.name:<20} {member_count:>6} members{lag_notice}  "
                    f"{format_rule_summary(rules)}"
                )
            )


@manage_groups.command("set")
@click.argument("name")
@click.option("--checkpoints", metavar="NAMES", default="", help="lobby,vault or all.")
@click.option("--schedule", metavar="HOURS", default="", help="As in 'mon-fri 08:00-18:00'.")
@click.option("--time-zone", metavar="ZONE", default="", help="Of the schedule.")
@context_options
@admin_option
def set_group(
    context: CommandContext, name: str, checkpoints: str, schedule: str, time_zone: str
) -> None:
    """Make or change a group. Its members' rules change with it."""
    with context.open_for_update() as admin:
        group = admin.groups.set(name, checkpoints, schedule, time_zone)
        print_line(escape_unprintable(f"saved group {group.name}"))


@manage_groups.command("remove")
@click.argument("name")
@context_options
@admin_option
def remove_group(context: CommandContext, name: str) -> None:
    """Remove a group that has no members."""
    with context.open_for_update() as admin:
        admin.groups.remove(name)
    print_line(escape_unprintable(f"removed group {name}"))


COMMANDS = (manage_groups,)
