"""What a drill is: its file format, and the calls that follow from a file and a seed."""
