"""An embedded broker, a sample stream and a small model."""
