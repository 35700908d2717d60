from django.db import migrations, models

import django_actors.db.fields


class Migration(migrations.Migration):
    """Each new column is nullable, so no database rewrites a table, and 0.1 can go on writing."""

    dependencies = [
        ("django_actors", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="delivery",
            name="carried",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="carried values"),
        ),
        migrations.AddField(
            model_name="delivery",
            name="isolated_by",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="isolated by"),
        ),
        migrations.AddField(
            model_name="delivery",
            name="trace",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="trace"),
        ),
        migrations.AddField(
            model_name="instance",
            name="fields_set",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="fields set"),
        ),
        migrations.AddField(
            model_name="instance",
            name="started_turns",
            field=models.SmallIntegerField(null=True, verbose_name="started turns"),
        ),
        migrations.AddField(
            model_name="message",
            name="carried",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="carried values"),
        ),
        migrations.AddField(
            model_name="message",
            name="fields_set",
            field=django_actors.db.fields.ExactJSONField(null=True, verbose_name="fields set"),
        ),
        migrations.AddField(
            model_name="message",
            name="isolated_by",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="isolated by"),
        ),
        migrations.AddField(
            model_name="message",
            name="priority",
            field=models.SmallIntegerField(null=True, verbose_name="priority"),
        ),
        migrations.AddField(
            model_name="message",
            name="trace",
            field=django_actors.db.fields.ExactTextField(null=True, verbose_name="trace"),
        ),
    ]
