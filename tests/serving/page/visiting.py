"""What a visitor does in the page, and sees there."""

MARKUP = '<img src=x> ${1+1} {{x}} **`a`**'


def expect(locator):
    from playwright.sync_api import expect  # not in the pinned environment

    return expect(locator)


def answer_of(ask, *arguments, **options):
    return ask(*arguments, **options)[0]['answer']


def upload(page, files):
    page.locator('input[type=file]').set_input_files(files)


def expect_uploads(page, files):
    names = [f'{number}. {file.name}' for number, file in enumerate(files, start=1)]
    expect(page.locator('#uploads [aria-busy=false] .name')).to_have_text(names)
    expect(page.locator('#uploads li')).to_have_count(len(files))


def type_and_enter(page, question):
    page.get_by_label('Question', exact=True).fill(question)
    page.get_by_label('Question', exact=True).press('Enter')


def expect_answers(page, answers):
    expect(page.locator('.answer')).to_have_text(answers)
    expect(page.locator('.reply.note')).to_have_count(0)


def click(page, name):
    page.get_by_role('button', name=name).click()
