"""What `record` runs with a release. It uses only public names, as a project would."""

#: This variable is set during a recording: what fails or crashes then succeeds after the upgrade.
TROUBLE = "ACTORS_TEST_TROUBLE"
#: A worker sets this one, for itself and its child processes.
WORKER_PID = "ACTORS_TEST_WORKER_PID"
