"""Everything around the engines: workers, the queue of rows, the journal and the outputs."""
