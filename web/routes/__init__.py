"""HTTP routes: the REST API, its dependencies, and the static pages."""
