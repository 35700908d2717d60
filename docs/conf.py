"""Sphinx's settings. Nothing here may need the network."""

from importlib.metadata import version as installed_version

import django
from django.conf import settings

# autodoc imports the models and the admin.
settings.configure(
    INSTALLED_APPS=[
        "django.contrib.admin",
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "django_actors",
    ],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
)
django.setup()

project = "django-actors"
author = "the django-actors contributors"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
# Docstrings mark code with single backticks, as Markdown does.
default_role = "literal"
# It would turn the two hyphens of an option into a dash.
smartquotes = False

add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
