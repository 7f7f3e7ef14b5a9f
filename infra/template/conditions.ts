import { CfnCondition, Fn, type CfnParameter, type ICfnRuleConditionExpression } from 'aws-cdk-lib';

export function equals(parameter: CfnParameter, value: string): ICfnRuleConditionExpression {
  return Fn.conditionEquals(parameter.valueAsString, value);
}

export function isGiven(parameter: CfnParameter): ICfnRuleConditionExpression {
  return Fn.conditionNot(equals(parameter, ''));
}

export function whenGiven(parameter: CfnParameter): CfnCondition {
  return new CfnCondition(parameter.stack, `Has${parameter.node.id}`, { expression: isGiven(parameter) });
}

export function whenTrue(parameter: CfnParameter): CfnCondition {
  return new CfnCondition(parameter.stack, `Use${parameter.node.id}`, {
    expression: equals(parameter, 'true'),
  });
}
