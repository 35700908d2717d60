"""What `record` runs with a release. Only public names, so that any release can run it."""

#: This variable is set during a recording: what fails or crashes then succeeds after the upgrade.
TROUBLE = "ACTORS_TEST_TROUBLE"
