"""Every option once. The flags and the job file both come from here."""
