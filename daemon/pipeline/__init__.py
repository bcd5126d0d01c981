"""The decision pipeline: validate, track, recognize, authorize, commit and publish."""
