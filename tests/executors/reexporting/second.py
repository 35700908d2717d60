from tests.executors.reexporting import one
from tests.tasks.framework import task


@task
def two():
    return one.call() + 1
