"""CSV roster import and export: parsing, row matching, planning and applying."""
