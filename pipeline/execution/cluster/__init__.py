"""The executor on Ray Data. Nothing else imports Ray."""
