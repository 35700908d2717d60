"""What is measured. Each part gives figures, and fails if the work was not done."""
