"""The intermediate representation: instructions, loops and layout groups."""
