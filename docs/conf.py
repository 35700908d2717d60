"""Sphinx's settings. Nothing here may need the network."""

from importlib.metadata import version as installed_version

project = "django-actors"
author = "the django-actors contributors"
release = installed_version(project)

extensions = ["myst_parser"]
myst_heading_anchors = 3
# It would turn the two hyphens of an option into a dash.
smartquotes = False

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
