"""From a strategy per op to the list of steps that is priced, run and shown."""
