"""Gallery search: index features, the flat index and candidate preselection."""
