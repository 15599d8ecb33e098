"""What pipeline stages gain and cost, on one machine."""
