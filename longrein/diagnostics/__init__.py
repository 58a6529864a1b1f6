"""Commands that inspect a config or a finished run: doctor, audit, explain, export and the checks."""
