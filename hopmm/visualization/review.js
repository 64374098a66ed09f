// The review: one window at a time, the answers so far, and the timelines. See labelling/review.py.

const $ = selector => document.querySelector(selector);
const data = JSON.parse($('#data').textContent);
const player = new Player($('#stage'), $('#remark'));
const windowsById = new Map(data.windows.map(each => [each.id, each]));
const checkedBefore = new Map(data.checked.map(row => [row.id, row]));
const known = new Set(data.known);
const placeOf = ({ clip }) => [data.clips[clip].start, data.clips[clip].end];
const percent = share => `${Math.round(100 * share)}%`;
const span = ({ start, end }) => (end === null ? '' : `, ${clock(start)} to ${clock(end)}`);

// Every answer in the order given, so that undo outlasts a reload. Other tabs share it.
const STORAGE_KEY = `hopmm review 1 ${data.table}`;
let log = [];
let isUnsaved = false; // the browser has refused to keep an answer
let queue = data.windows;
let position = 0; // past the queue's end, no window is shown
let shownEvent = null; // one that was clicked in a timeline, and is shown instead

function readLog() {
  try {
    if (!isUnsaved) log = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? [];
  } catch { /* the first answer will warn of it */ }
}

// The table's name, or a row's id, may since have been used for other footage or questions.
function stillHolds(row) {
  const now = windowsById.get(row.id);
  if (now) return String([now.about, placeOf(now)]) === String([row.about, row.place]);
  return !checkedBefore.has(row.id) && row.about.every(part => known.has(part));
}

function changeLog(change) {
  readLog();
  const result = change();
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(log));
  } catch {
    isUnsaved = true;
    $('#warning').textContent = 'This browser does not keep your answers. Save them before you leave.';
    $('#warning').hidden = false;
  }
  return result;
}

function checkedRows() {
  const rows = new Map(checkedBefore);
  for (const row of log.filter(stillHolds)) {
    rows.set(row.id, { ...row, line: (windowsById.get(row.id) ?? row).line });
  }
  return rows;
}

function goTo(place) {
  [position, shownEvent] = [Math.max(0, Math.min(place, queue.length)), null];
  render();
}

function goToNextUnchecked(from) {
  const rows = checkedRows();
  const unchecked = [...queue.keys()].filter(place => !rows.has(queue[place].id));
  goTo(unchecked.find(place => place >= from) ?? unchecked[0] ?? queue.length);
}

function answer(text) {
  const { id, question, about, line } = queue[position], place = placeOf(queue[position]);
  changeLog(() => log.push({ id, question, about, line, place, answer: text }));
  goToNextUnchecked(position + 1);
}

function undo() {
  const undone = changeLog(() => log.splice(log.findLastIndex(stillHolds), 1)[0]);
  const placeOfIt = () => queue.findIndex(each => each.id === undone?.id);
  if (undone && placeOfIt() < 0) filter('');
  goTo(placeOfIt() < 0 ? position : placeOfIt());
}

function filter(question) {
  $('#filter').value = question;
  queue = data.windows.filter(each => !question || each.question === question);
  for (const lane of document.querySelectorAll('[data-question]')) {
    lane.hidden = Boolean(question) && lane.dataset.question !== question;
  }
  goToNextUnchecked(0);
}

function save() {
  readLog();
  // Spliced as text, since JavaScript would round a row's long numbers.
  const lines = [...checkedRows().values()].map(row =>
    `{"answer": ${JSON.stringify(row.answer)}, "checked": "x", ${row.line.slice(1)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: 'application/jsonl' }));
  element('a', { href, download: data.download }).click();
}

// The choices' first characters if they differ. Otherwise their places, as letters among numbers.
function keysOf(choices) {
  const firsts = choices.map(choice => choice[0].toUpperCase());
  if (new Set(firsts).size === firsts.length && /^[0-9A-Y]+$/.test(firsts.join(''))) return firsts;
  const keys = /[0-9]/.test(firsts.join('')) ? 'ABCDEFGHIJKLMNOPQRSTUVWXY' : '123456789';
  return choices.map((_, place) => keys[place] ?? '');
}

function render() {
  const rows = checkedRows(), shown = shownEvent ? null : queue[position];
  const done = queue.filter(each => rows.has(each.id)).length;
  Object.assign($('progress'), { max: queue.length || 1, value: done });
  $('#count').textContent = `${done} of ${queue.length} checked`;
  Object.assign($('#save'), { disabled: !rows.size, textContent: `Save checked rows (${rows.size})` });
  $('#undo').disabled = !log.some(stillHolds);
  $('#back').disabled = !position && !shownEvent;
  $('#skip').disabled = !shown;

  const clip = shownEvent ?? data.clips[shown?.clip] ?? { stills: [] };
  player.play(clip);
  $('#place').textContent = clip.name ? clip.name + span(clip) + (shown ? ` · id ${shown.id}` : '') : '';
  const ending = done < queue.length ? 'This is the end of the queue.' : 'All are checked.';
  $('#question').textContent = (shownEvent ?? shown)?.question ?? ending;
  const guess = shownEvent ?? shown, sureness = guess?.confidence ? ` (${percent(guess.confidence)})` : '';
  $('#guess').textContent = guess ? `${shownEvent ? 'Event' : 'The model'}: ${guess.answer}${sureness}` : '';
  renderAnswers(shown, rows);
}

function renderAnswers(shown, rows) {
  const choices = shown?.choices ?? [], keys = keysOf(choices), given = rows.get(shown?.id)?.answer;
  $('#choices').replaceChildren(...choices.map((choice, place) => {
    const key = keys[place] && element('kbd', {}, keys[place]);
    const properties = { onclick: () => answer(choice), ariaPressed: String(choice === given) };
    return element('button', properties, key, choice);
  }));
  $('#free').hidden = !shown || choices.length > 0;
  if (!$('#free').hidden) $('#free input').value = given ?? shown.answer;

  const answers = [...rows.values()].filter(row => row.question === shown?.question);
  const counts = choices.map(choice => `${choice} ${answers.filter(row => row.answer === choice).length}`);
  const isOneSided = choices.length && new Set(answers.map(row => row.answer)).size === 1;
  $('#tally').textContent = counts.length ? `Checked for this question: ${counts.join(' · ')}` : '';
  if (isOneSided) $('#tally').append(element('br'), 'Training needs another answer too.');
}

function renderTimeline(video) {
  const lanes = video.lanes.map(([[question, said], events]) => {
    const bars = events.map(([start, end, confidence]) => {
      const shown = { ...video, question, answer: said, confidence, start, end, stills: [] };
      const title = `${said}${span(shown)}`;
      const bar = element('button', { title, ariaLabel: title });
      const [left, width] = [start, end - start].map(time => `${100 * time / video.end}%`);
      Object.assign(bar.style, { left, width, opacity: .2 + .8 * (confidence ?? 1) });
      bar.onclick = () => {
        shownEvent = shown;
        render();
        $('#review').scrollIntoView({ block: 'nearest' });
      };
      return bar;
    });
    const name = element('small', {}, `${question} ${said}`);
    const lane = element('div', {}, name, element('div', { className: 'lane' }, ...bars));
    lane.dataset.question = question;
    return lane;
  });
  const times = [0, video.end].map(time => element('span', {}, clock(time)));
  const axis = element('small', { className: 'axis' }, ...(lanes.length ? times : ['No events']));
  return element('article', {}, element('h3', {}, video.name), ...lanes, axis);
}

function onKey(press) {
  const isTyping = press.target.matches('input, select');
  if (isTyping || press.repeat || press.altKey) return;
  const key = press.key.toUpperCase(), hasModifier = press.ctrlKey || press.metaKey;
  const choices = shownEvent || hasModifier ? [] : queue[position]?.choices ?? [];
  const place = keysOf(choices).indexOf(key);
  const moves = { ARROWLEFT: '#back', ARROWRIGHT: '#skip', Z: '#undo' };
  if (choices[place]) answer(choices[place]);
  else if (moves[key]) $(moves[key]).click();
  else if (key === 'ENTER' && !$('#free').hidden && press.target === document.body) $('#free').requestSubmit();
  else return;
  press.preventDefault();
}

for (const question of new Set(data.windows.map(each => each.question))) {
  $('#filter').append(new Option(question, question));
}
for (const video of data.videos) $('#timelines').append(renderTimeline(video));
$('#timelines').hidden = !data.videos.length;
$('#filter').onchange = ({ target }) => {
  filter(target.value);
  target.blur(); // or the next answer's key would choose another question
};
$('#free').onsubmit = submission => {
  submission.preventDefault();
  document.activeElement.blur();
  answer($('#free input').value.trim());
};
$('#undo').onclick = undo;
$('#back').onclick = () => goTo(shownEvent ? position : position - 1);
$('#skip').onclick = () => goTo(position + 1);
$('#save').onclick = save;
addEventListener('keydown', onKey);
addEventListener('beforeunload', leaving => isUnsaved && leaving.preventDefault());
readLog();
filter('');
