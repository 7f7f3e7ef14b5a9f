import { join } from 'node:path';
import { App, Validations } from 'aws-cdk-lib';
import { AwsSolutionsChecks } from 'cdk-nag';
import { indentDashboard } from './dashboard';
import { withoutDefaults } from './defaults';
import { joinsToSubs } from './joins';
import type { Template } from './json';
import { TemplateStack } from './stack';
import { toYaml } from './yaml';

export const TEMPLATE_PATH = join(__dirname, '../template.yaml');

/** The text of `template.yaml`. Fails on any cdk-nag finding. */
export async function render(): Promise<string> {
  const app = new App();
  const stack = new TemplateStack(app);
  Validations.of(app).addPlugins(new AwsSolutionsChecks(app));
  const template = app.synth().getStackArtifact(stack.artifactId).template as Template;
  const chosen = stack.substitutes.applyTo(stack.optional.applyTo(template));
  const readable = joinsToSubs(withoutDefaults(chosen));
  await indentDashboard(readable);
  const body = toYaml({ AWSTemplateFormatVersion: '2010-09-09', ...readable });
  return `# Generated from the CDK construct by \`npm run template\`. Do not edit.\n${body}`;
}
