import django

from benchmarks import stamps

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


@task
def mark(n):
    stamps.mark(n)
