import { writeFileSync } from 'node:fs';
import { TEMPLATE_PATH, render } from './render';

writeFileSync(TEMPLATE_PATH, render());
