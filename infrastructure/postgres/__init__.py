"""The PostgreSQL store. Importing its modules needs the `postgres` extra."""
