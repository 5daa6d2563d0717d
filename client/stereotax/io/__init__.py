"""Reading and writing files on the client: specs, arrays, tables and saved results."""
