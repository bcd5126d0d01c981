"""Installation checks for `rangegate doctor`. Each failed check has a remedy."""
