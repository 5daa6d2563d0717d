"""From states to tables: one module for each kind of measure."""
