"""The mini-batch update as pure functions: no host read, and no branch on an array's value."""
