"""All the SQL of the mailbox engine, on the tables of actors (instances) and of messages.

    rows          The plain objects that these statements read and write.
    instances     Lock, read, mark and save an actor's row.
    pending       Read an actor's mailbox, in the order in which it runs.
    messages      Insert and change messages.
    occurrences   Read the stored occurrences of reminders.
    polls         Find the actors that have a message ready, for workers.
    versions      Tell whether actors or messages have changed, for live queries.
    dialects      The parts of these statements that differ between databases.
    monitoring    Count and list messages, for the status and the admin.
    maintenance   Change many stored rows, for pruning, erasure and repairs.

The statements are SQL text, because compiling them with the ORM would cost several times as much as
the rest of a call. A function that is named `..._statement` only builds its statement, so that the
caller can send several statements in one round trip.
"""
