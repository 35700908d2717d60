from tests.tasks.framework import task


@task
def one():
    return 1
