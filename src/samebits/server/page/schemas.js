// JSON Schema ignores names that it does not know, so an example or a slip is a valid schema.

const words = (text) => text.split(/\s+/);
const MAPS = words("properties patternProperties $defs definitions");
const NESTED = words("items prefixItems additionalItems additionalProperties allOf anyOf oneOf");
const RULES = words(`type const enum required pattern format multipleOf $ref properties
  patternProperties minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength minItems
  maxItems minProperties maxProperties`).concat(NESTED);
const NOTES = words(`title description default examples deprecated readOnly writeOnly discriminator
  definitions uniqueItems propertyNames contentEncoding contentMediaType`);
const EXAMPLE = '{"type": "object", "properties": {"colour": {"type": "string"}}}';

/** What in a schema has no effect, or "". The server refuses whatever is wrong with it. */
export function schemaHint(text) {
  let schema;
  try {
    schema = JSON.parse(text);
  } catch {
    return "";
  }
  if (schema !== true && !text.trim().startsWith("{")) return "";
  if (!RULES.some((name) => name in Object(schema))) {
    return `The schema in Settings allows any JSON. To ask for a field, write ${EXAMPLE}.`;
  }
  const unknown = [...new Set(unknownNames(schema))].map((name) => `"${name}"`).join(", ");
  return unknown && `These names in the schema in Settings have no effect: ${unknown}.`;
}

function unknownNames(schema) {
  if (Array.isArray(schema)) return schema.flatMap(unknownNames);
  if (!(schema instanceof Object)) return [];
  return Object.entries(schema).flatMap(([name, value]) => {
    if (MAPS.includes(name)) return unknownNames(Object.values(value ?? {}));
    if (NESTED.includes(name)) return unknownNames(value);
    return RULES.includes(name) || NOTES.includes(name) || /^(\$|x-)/.test(name) ? [] : [name];
  });
}
