import { isObject, referenceOf, rewrite, type Template } from './json';

/** CDK builds every string with `Fn::Join`. `Fn::Sub` gives the same one, and is shorter and easier to read. */
export function joinsToSubs(template: Template): Template {
  return rewrite(template, (value) => {
    const join = isObject(value) ? value['Fn::Join'] : undefined;
    return Array.isArray(join) && join[0] === '' ? toSub(join[1] as unknown[]) : value;
  }) as Template;
}

function toSub(parts: unknown[]): object {
  const variables: Record<string, unknown> = {};
  const variableFor = (part: unknown): string => {
    const names = Object.keys(variables);
    const known = names.find((name) => JSON.stringify(variables[name]) === JSON.stringify(part));
    const name = known ?? unusedName(nameOf(part), names);
    variables[name] = part;
    return name;
  };
  const text = parts
    .map((part) =>
      typeof part === 'string'
        ? part.replaceAll('${', '${!')
        : `\${${referenceOf(part) ?? variableFor(part)}}`,
    )
    .join('');
  return { 'Fn::Sub': Object.keys(variables).length > 0 ? [text, variables] : text };
}

/** After the first thing that it refers to: `ChosenFleet` for a condition, or else such as `ImagePart`. */
function nameOf(part: unknown): string {
  const subject = referencesIn(part)[0]?.replace(/\W/g, '') ?? 'Name';
  return isObject(part) && 'Fn::If' in part ? `Chosen${subject}` : `${subject}Part`;
}

function referencesIn(value: unknown): string[] {
  const reference = referenceOf(value);
  if (reference) return [reference];
  return isObject(value) ? Object.values(value).flatMap(referencesIn) : [];
}

function unusedName(name: string, used: string[]): string {
  const alike = used.filter((each) => each.startsWith(name)).length;
  return alike === 0 ? name : `${name}${alike + 1}`;
}
