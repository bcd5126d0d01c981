"""Access rules, their text format, and the permissions of clients and operators."""
