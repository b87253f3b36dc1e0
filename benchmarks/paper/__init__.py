"""Our versions of the tables and figures of "Relational Similarity Machines". See docs/paper.md."""
