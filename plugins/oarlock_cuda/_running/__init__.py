"""From steps to work on a card: memory, launches and graphs."""
