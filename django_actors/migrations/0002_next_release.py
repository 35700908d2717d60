from django.db import migrations, models


class Migration(migrations.Migration):
    """Each new column is nullable, so no database rewrites a table, and 0.1 can go on writing."""

    dependencies = [("django_actors", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="instance",
            name="started_turns",
            field=models.SmallIntegerField(null=True, verbose_name="started turns"),
        ),
        migrations.AddField(
            model_name="message",
            name="priority",
            field=models.SmallIntegerField(null=True, verbose_name="priority"),
        ),
    ]
