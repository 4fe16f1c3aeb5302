"""MetaBalance, Gradient Vaccine and PCGrad."""
