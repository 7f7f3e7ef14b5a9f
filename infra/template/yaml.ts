import { Document, isScalar, visit } from 'yaml';
import { referenceOf } from './json';

/** With the short forms that people write: `!Ref Jobs`, `!GetAtt Jobs.Arn` and `!Sub text`. */
export function toYaml(template: object): string {
  // CloudFormation takes no aliases, and reads YAML 1.1, where a bare 2012-10-17 is a date.
  const document = new Document(template, { aliasDuplicateObjects: false, compat: 'yaml-1.1' });
  visit(document, {
    Map(_key, map) {
      const [only, ...others] = map.items;
      const name = /^(?:Fn::)?(Ref|GetAtt|Sub)$/.exec(String(only?.key))?.[1];
      if (!name || others.length > 0) return undefined;
      const reference = referenceOf(map.toJSON());
      const argument = reference ? document.createNode(reference) : only?.value;
      if (!isScalar(argument)) return undefined;
      argument.tag = `!${name}`;
      return argument;
    },
  });
  return document.toString({ lineWidth: 110, blockQuote: 'literal' });
}
