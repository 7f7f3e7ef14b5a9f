import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { isScalar, parseDocument, visit } from 'yaml';
import type { Resource, Template } from '../../template/json';
import { toYaml } from '../../template/yaml';
import { ROOT } from './process';

export const TEMPLATE = readFileSync(join(ROOT, 'infra/template.yaml'), 'utf8');

/** As it was shipped, since users' stacks were made from it. Replace it at each release, and never edit it. */
export const RELEASED_TEMPLATE = readFileSync(join(__dirname, '../fixtures/last-release.yaml'), 'utf8');

/** With each function in its long form. */
export function parseTemplate(text = TEMPLATE): Template {
  const document = parseDocument(text);
  visit(document, {
    Node(_key, node) {
      const name = node.tag?.slice(1);
      if (!name) return undefined;
      node.tag = undefined;
      const argument = name === 'GetAtt' && isScalar(node) ? String(node.value).split('.') : node;
      return document.createNode({ [name === 'Ref' ? name : `Fn::${name}`]: argument });
    },
  });
  return document.toJS() as Template;
}

export interface AlarmMetric {
  readonly Namespace: string;
  readonly MetricName: string;
  readonly Dimensions: { Name: string; Value: unknown }[];
}

interface Alarm extends Partial<AlarmMetric> {
  readonly Metrics?: { Expression?: unknown; MetricStat?: { Metric: AlarmMetric } }[];
}

export function alarms({ Resources }: Pick<Template, 'Resources'>): Resource[] {
  return Object.values(Resources).filter(({ Type }) => Type === 'AWS::CloudWatch::Alarm');
}

export function inputsOf({ Properties }: Resource): AlarmMetric[] {
  const alarm = Properties as Alarm;
  return alarm.Metrics?.flatMap((query) => query.MetricStat?.Metric ?? []) ?? [alarm as AlarmMetric];
}

const emulated = new Map<string, string>();

/**
 * The template with one change, because the emulator refuses metric math: such an alarm watches its
 * first input, and has its expression as its description.
 */
export function emulatedTemplate(text = TEMPLATE): string {
  const known = emulated.get(text);
  if (known) return known;
  const document = parseTemplate(text);
  for (const alarm of alarms(document)) {
    const { Metrics, ...rest } = alarm.Properties as Alarm;
    if (!Metrics) continue;
    const plain = { Statistic: 'Maximum', Period: 300, AlarmDescription: Metrics[0]?.Expression };
    alarm.Properties = { ...rest, ...inputsOf(alarm)[0], ...plain };
  }
  const result = toYaml(document);
  emulated.set(text, result);
  return result;
}
