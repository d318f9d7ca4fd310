"""Short ways to write a JSON Schema."""

INTEGER, NUMBER, STRING, BOOLEAN = ({"type": name} for name in ("integer", "number", "string", "boolean"))


def obj(optional=(), /, **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required}
