"""Cases whose defaults have improved for new models. Their stored files still go on as they did."""

IMPROVED = [
    ("b80cdeb", "converted"),  # one draw a step, another starting sigma, and the adaptive step
]
