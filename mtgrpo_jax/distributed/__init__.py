"""Several hosts: how they find each other, their link, and the store through which they agree."""
