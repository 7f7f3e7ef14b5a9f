import { format } from 'prettier';
import type { Template } from './json';

/** CDK writes the dashboard's JSON on one line of thousands of characters. */
export async function indentDashboard({ Resources }: Template): Promise<void> {
  const { 'Fn::Sub': body } = Resources.Dashboard?.Properties?.DashboardBody as {
    'Fn::Sub': [string, object];
  };
  body[0] = await format(body[0], { parser: 'json', printWidth: 100 });
}
