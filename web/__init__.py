"""The web console: its pages, the door display and the REST API. It does not import numpy."""
