//! The table on a terminal, refreshed until the user quits.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};
use ratatui::{DefaultTerminal, Frame};

use super::View;
use super::table::{self, ALIGNMENT, EMPTY, HEADINGS};
use crate::output::printable;

const KEYS: &str = "q quit   p peers on or off   arrows, PgUp, PgDn scroll   `laneway why PID` says what one waits for";

struct Screen {
    view: View,
    shows_peers: bool,
    /// The first row and the first column that are shown.
    top: usize,
    left: usize,
}

pub fn run(view: View, interval: Duration) -> Result<()> {
    let mut terminal = ratatui::try_init().context("cannot take over the terminal; try --json")?;
    let ended = Screen { view, shows_peers: true, top: 0, left: 0 }.run(&mut terminal, interval);
    ratatui::restore();
    ended
}

impl Screen {
    fn run(&mut self, terminal: &mut DefaultTerminal, interval: Duration) -> Result<()> {
        let mut refreshed = Instant::now();
        loop {
            let page = usize::from(terminal.draw(|frame| self.draw(frame))?.area.height.saturating_sub(2));
            if !event::poll(interval.saturating_sub(refreshed.elapsed()))? {
                self.view.refresh()?;
                refreshed = Instant::now();
            } else if let Event::Key(key) = event::read()? {
                match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                    KeyCode::Char('p') => self.shows_peers = !self.shows_peers,
                    KeyCode::Up => self.top = self.top.saturating_sub(1),
                    KeyCode::Down => self.top += 1,
                    KeyCode::PageUp => self.top = self.top.saturating_sub(page),
                    KeyCode::PageDown => self.top += page,
                    KeyCode::Left => self.left = self.left.saturating_sub(1),
                    KeyCode::Right => self.left = (self.left + 1).min(HEADINGS.len() - 1),
                    _ => {}
                }
            }
        }
    }

    fn draw(&mut self, frame: &mut Frame) {
        let [body, foot] = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        frame.render_widget(KEYS.dim(), foot);
        if self.view.processes.is_empty() {
            return frame.render_widget(EMPTY, body);
        }
        let (rows, height) = (table::rows(&self.view, self.shows_peers), usize::from(body.height.saturating_sub(1)));
        self.top = self.top.min(rows.len().saturating_sub(height));
        let rows: Vec<_> = rows.iter().skip(self.top).take(height).map(|row| row.each_ref().map(printable)).collect();
        // The columns that do not fit are cut off, and none is squeezed.
        let mut room = usize::from(body.width);
        let widths = (self.left..HEADINGS.len()).map(|at| {
            let width = rows.iter().map(|row| row[at].chars().count()).fold(HEADINGS[at].len(), Ord::max).min(room);
            room = room.saturating_sub(width + 1);
            width as u16
        });
        let widths: Vec<_> = widths.take_while(|&width| width > 0).collect();
        let row = |cells: &table::Row| {
            let cell = |(text, side): (&String, char)| match side {
                '>' => Line::from(text.clone()).right_aligned(),
                _ => Line::from(text.clone()),
            };
            let row = Row::new(cells.iter().zip(ALIGNMENT.chars()).skip(self.left).take(widths.len()).map(cell));
            if cells[0].is_empty() { row } else { row.bold() }
        };
        let headings = row(&HEADINGS.map(String::from)).reversed();
        frame.render_widget(Table::new(rows.iter().map(row), widths.clone()).header(headings), body);
    }
}
