"""The web app. `frame` says how to add a page."""
