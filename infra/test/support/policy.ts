import assert from 'node:assert/strict';
import type { Emulator } from './emulator';
import type { Access } from './recorder';
import { present } from './stack';

interface Statement {
  readonly Effect: string;
  readonly Action: string | string[];
  readonly Resource: string | string[];
  readonly Condition?: Record<string, Record<string, string | string[]>>;
}

/** Every call here has one value for a key, and for that these all match alike. */
const OPERATORS = ['ArnEquals', 'StringEquals', 'StringLike', 'ForAllValues:StringLike'];

/** As much of IAM as the stack's policies use. The emulator's own simulator takes no condition keys. */
export class Policy {
  private readonly statements: Statement[];

  private constructor(documents: (string | undefined)[]) {
    this.statements = documents.flatMap(
      (text) => (JSON.parse(decodeURIComponent(present(text))) as { Statement: Statement[] }).Statement,
    );
    for (const { Effect, Condition = {} } of this.statements) {
      assert.equal(Effect, 'Allow');
      for (const operator of Object.keys(Condition)) assert.ok(OPERATORS.includes(operator), operator);
    }
  }

  static async ofRole({ iam }: Emulator, roleArn: string | undefined): Promise<Policy> {
    const RoleName = present(roleArn).replace(/.*\//, '');
    const { PolicyNames = [] } = await iam.listRolePolicies({ RoleName });
    const inline = await Promise.all(
      PolicyNames.map((PolicyName) => iam.getRolePolicy({ RoleName, PolicyName })),
    );
    const { AttachedPolicies = [] } = await iam.listAttachedRolePolicies({ RoleName });
    const attached = await Promise.all(AttachedPolicies.map((each) => managed(iam, each.PolicyArn)));
    return new Policy([...inline.map((each) => each.PolicyDocument), ...attached]);
  }

  static async managed({ iam }: Emulator, arn: string): Promise<Policy> {
    return new Policy([await managed(iam, arn)]);
  }

  get grants(): Access[] {
    return this.statements.flatMap(({ Action, Resource }) =>
      [Action].flat().flatMap((action) => [Resource].flat().map((resource) => ({ action, resource }))),
    );
  }

  allows({ action, resource, context = {} }: Access): boolean {
    return this.statements.some(
      ({ Action, Resource, Condition = {} }) =>
        matches(Action, action) &&
        matches(Resource, resource) &&
        Object.values(Condition)
          .flatMap((tests) => Object.entries(tests))
          .every(([key, patterns]) => matches(patterns, context[key] ?? '')),
    );
  }

  /** The calls that it refuses, each once. */
  denied(seen: Access[]): string[] {
    assert.ok(seen.length > 0, 'no call was recorded');
    return [
      ...new Set(seen.filter((each) => !this.allows(each)).map((each) => `${each.action} ${each.resource}`)),
    ];
  }

  /** What it grants and no call needed, each as `action resource`. */
  unused(seen: Access[]): string[] {
    return this.grants
      .filter(
        (grant) =>
          !seen.some((each) => matches(grant.action, each.action) && matches(grant.resource, each.resource)),
      )
      .map(({ action, resource }) => `${action} ${resource}`)
      .sort();
  }
}

async function managed(iam: Emulator['iam'], PolicyArn: string | undefined): Promise<string | undefined> {
  const VersionId = (await iam.getPolicy({ PolicyArn })).Policy?.DefaultVersionId;
  return (await iam.getPolicyVersion({ PolicyArn, VersionId })).PolicyVersion?.Document;
}

function matches(patterns: string | string[], text: string): boolean {
  return [patterns].flat().some((pattern) => {
    const source = pattern.replace(/[^\w*]/g, '\\$&').replaceAll('*', '.*');
    return new RegExp(`^${source}$`).test(text);
  });
}
