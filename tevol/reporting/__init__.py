"""Tables, HTML reports and exported files."""
