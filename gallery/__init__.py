"""The enrollment database: people, access rules, templates, keys, the audit log and backups."""
