"""The only writers. Each loads, decides, writes with a guard, and acts after the commit."""
