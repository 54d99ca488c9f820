"""`tensorserve load-test`: Locust users who check every answer."""
