"""The shares of a fairness rule's domain that are proved fair and proved unfair."""
